"""Where the user's step runs: a throwaway process or, inline, a copy in this one."""
