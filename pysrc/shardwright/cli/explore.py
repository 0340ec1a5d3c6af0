"""`shardwright explore`."""

from typing import Annotated

from typer import Option

from shardwright.explorer.server import serve


def explore(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Only print the page's address.")
    ] = False,
) -> None:
    """Open a page that plans as you type, with charts, a timeline and a map of what fits.

    It needs the `web` extra, and listens on this machine only.

    \b
    Examples:
      shardwright explore
      shardwright explore --port 8400 --no-browser
    """
    serve(port=port, browser=not no_browser)
