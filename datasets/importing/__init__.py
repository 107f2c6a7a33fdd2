"""From files to a store: listing -> pairing -> subjects -> cases -> packing -> checks.

`discovery` runs the steps up to cases, on headers alone, and `pipeline` runs them all.
`unlabelled_images` does the same for images without masks.
"""
