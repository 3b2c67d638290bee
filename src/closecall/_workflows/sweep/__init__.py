"""Every OpInfo sample through a back end. Only `kernels`, in a process of its own, needs torch."""
