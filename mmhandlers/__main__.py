import sys

from mmhandlers.cli.main import main

sys.exit(main())
