"""The entry point. Signal handling is set up before any slow import."""

from dacli.cli.supervisor import supervise_process


def main() -> None:
    with supervise_process():
        from dacli.cli import app

        app.main()


if __name__ == "__main__":
    main()
