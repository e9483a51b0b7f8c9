"""From episodes to per-episode scores, and from scores to paired statistics."""
