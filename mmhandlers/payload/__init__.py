"""Every wire dialect, read into typed items. Raw dictionaries stop here."""
