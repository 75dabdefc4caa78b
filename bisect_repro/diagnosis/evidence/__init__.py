"""Questions about two runs that several causes ask. The answers are data, and blame nothing."""
