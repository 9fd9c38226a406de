"""What a failure means: its frames, its category and hint, and the group that it joins."""
