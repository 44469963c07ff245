"""From the images, videos and sounds of a request to what ranks encode."""
