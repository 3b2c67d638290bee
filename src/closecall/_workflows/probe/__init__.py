"""Find how a matmul or a sum rounds, from its answers to designed inputs."""
