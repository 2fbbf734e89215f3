"""Who holds which bytes of a device, who waits, and where a trial goes."""
