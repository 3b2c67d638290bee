from pathlib import Path


def is_second_run(name):
    """Counted in a file, since the second run has a process of its own."""
    with Path(f"{name}.runs").open("a") as file:
        file.write(".")
        return file.tell() > 1
