"""What to say when media are not read as a viewer shows them, for the sake of existing vectors."""


def not_corrected(cause: str) -> str:
    """Finish a warning about a correction that `as_viewed=False` left out."""
    return (
        f"{cause}, so that its vector fits existing indexes. For a new index, "
        "MMHANDLERS_EMBED_AS_VIEWED=true reads it as a viewer shows it."
    )
