"""A function that does nothing, so that all the time is the kit's own."""

import htctune

htctune.start(htctune.MapSettings).map(lambda rows: [{"answer": 0} for _ in rows])
