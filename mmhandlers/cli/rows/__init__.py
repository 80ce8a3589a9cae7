"""What `mmhandlers batch` is made of: rows in, requests, results out."""
