"""`python -m clearhead_service` is the `clearhead` command."""

from .cli import main

main()
