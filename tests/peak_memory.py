"""The peak memory of a command.

On Linux a new process starts with its parent's peak as its own. So this file, run as a script, starts the command from
a small process, and earlier tests do not count against it.
"""

import subprocess
import sys


def run_measured(*command):
    """The exit status, all that was printed, and the peak in GB of the command's largest process."""
    launcher = [sys.executable, __file__, *map(str, command)]
    done = subprocess.run(launcher, capture_output=True, text=True)
    return done.returncode, done.stderr, float(done.stdout)


if __name__ == "__main__":
    import resource  # not on Windows, where the other tests must still load

    status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
    sys.stdout.write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9))
    sys.exit(status)
