"""Draw a picture to ask a model about: python draw_shapes.py OUT.png"""

import sys

from PIL import Image, ImageDraw

image = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill="red")
image.save(sys.argv[1])
