import sys

from probe._cli.main import main

sys.exit(main())
