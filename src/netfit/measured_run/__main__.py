import sys
from pathlib import Path

from netfit.measured_run.child import main

sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
