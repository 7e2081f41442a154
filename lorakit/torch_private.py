"""Every use of torch's private API, so that a new torch release has one file to break."""
