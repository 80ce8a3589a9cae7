"""The mmhandlers command."""
