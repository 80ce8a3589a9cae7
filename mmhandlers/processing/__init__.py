"""Prompt building that families share. Nothing here touches a network's weights."""
