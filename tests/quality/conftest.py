from tests.tissue.images import skin as skin
from tests.tissue.images import skin_overview as skin_overview
