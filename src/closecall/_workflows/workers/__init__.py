"""Work that may crash or hang: child processes, here or on a cluster, and a journal of replies."""
