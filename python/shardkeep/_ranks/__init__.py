"""How the ranks of a call find each other, talk, and fail together."""
