"""The HTTP server behind `mmhandlers serve`. It needs the extra `server`."""
