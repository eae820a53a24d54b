"""This makes `python -m monarch` run the `monarch` command."""

from monarch.cli import main

if __name__ == "__main__":
    main(prog_name="monarch")
