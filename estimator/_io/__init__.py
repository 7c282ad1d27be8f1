"""Files: writing them whole, and the formats that several parts share."""
