"""The `closecall` command, and `python -m closecall`."""

import sys


def main() -> None:
    try:
        from ._cli.app import app
    except KeyboardInterrupt:  # from here on, each command sees to this itself
        print("closecall: interrupted", file=sys.stderr)
        sys.exit(130)  # what a shell gives for a command that Ctrl-C ended
    app(prog_name="closecall")


if __name__ == "__main__":
    main()
