"""The labelling app and the read-only report, which share their page's parts.

`table` is the file of labels, and `sheet` changes it. `images` lists the collection, and `adviser`
keeps a classifier up with both. `session` joins those, `server` answers the page in `page/`, and
`finishing` holds the last steps. The arithmetic is in `labelling`.
"""
