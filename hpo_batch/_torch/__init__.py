"""Every private API of torch that we use. Each has a test that notices when it changes."""
