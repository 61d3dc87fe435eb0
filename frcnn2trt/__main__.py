"""The command's entry point. It imports next to nothing, so that even an early Ctrl-C ends quietly."""

import signal
import sys


def main() -> None:
    # An ordinary exit unwinds the stack, which removes partial files and ends helper processes.
    for name in ("SIGTERM", "SIGHUP"):
        stop = getattr(signal, name, None)  # Windows has no SIGHUP
        if stop and signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        from frcnn2trt.cli.app import app

        app(prog_name="frcnn2trt")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
