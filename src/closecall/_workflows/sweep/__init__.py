"""Every OpInfo sample through a back end. Only `worker`, in a process of its own, needs torch."""
