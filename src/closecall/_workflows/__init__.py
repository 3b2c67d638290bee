"""The entry points. Each builds problems, chooses a policy and combines the findings."""
