"""The status page's files, by their paths under /admin/. They hold no data, and need no key."""

PAGE_MEDIA_TYPES = {
    "": "text/html",
    "chart.js": "text/javascript",
    "status.js": "text/javascript",
    "status.css": "text/css",
}
