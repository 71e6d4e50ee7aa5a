import sys

from copt_service.cli import main

sys.exit(main())
