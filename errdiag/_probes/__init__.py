"""What runs inside the user's process, beside their code."""
