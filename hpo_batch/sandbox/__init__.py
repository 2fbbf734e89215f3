"""Keep the user's code away from their files and experiment trackers while a probe runs it."""
