"""The entry point of the `spectre` command. It takes charge of signals before anything slow is imported."""

from launch import interrupts


def main(argv: list[str] | None = None) -> int:
    with interrupts.guarding():
        from launch.command import run_command

        return run_command(argv)
