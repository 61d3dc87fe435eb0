"""`tune`: the fastest settings that stay within a limit on lost accuracy."""
