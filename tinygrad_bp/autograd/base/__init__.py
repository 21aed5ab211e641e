"""What the whole engine builds on. Nothing here knows about ops or Values."""
