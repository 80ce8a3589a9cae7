"""What `mmhandlers deploy` does on the Hub. Each part is planned first, and applied only after consent."""
