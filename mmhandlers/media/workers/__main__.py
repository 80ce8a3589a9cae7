"""What a worker process runs: python -m mmhandlers.media.workers SOCKET PARENT."""

import sys

from mmhandlers.media.workers.child import main

main(*map(int, sys.argv[1:]))
