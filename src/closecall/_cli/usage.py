"""A command whose help shows its arguments as they are written in the manual."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Typer's releases dress a metavar each in their own way, as in `{ACTUAL}` or `LOG <str>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(argument.metavar for argument in self._of_kind("argument", ctx)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [
            (each.metavar.strip("[]."), each.help) for each in self._of_kind("argument", ctx)
        ]
        options = [each.get_help_record(ctx) for each in self._of_kind("option", ctx)]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _of_kind(self, kind: str, ctx: Any) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == kind]
