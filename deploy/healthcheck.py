"""The images' health check. It uses http.client, which starts quickly and ignores proxy settings."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["CLEARHEAD_PORT"]), timeout=4)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
