"""Sources to bytes, and bytes to pictures, pages, samples and frames, under the request's budget."""
