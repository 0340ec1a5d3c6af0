"""The command as a process."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def run() -> None:
    # Imports make many objects and no garbage. Scanning them, then and at exit, takes 0.15 s.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from shardwright.cli import main

    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
