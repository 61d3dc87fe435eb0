"""A network camera that a test serves itself, on loopback: Motion JPEG over HTTP, behind a password."""

import base64
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

from frcnn2trt.data.samples import draw_shapes

PASSWORD = "s3cret"


@contextmanager
def served_camera(count=12, seconds_apart=0.03, then_hang=False):
    """Yields its address. Each connection gets `count` frames, and is then closed, or left open and silent."""
    scenes = [np.array(draw_shapes(seed, 192, 256).image)[..., ::-1] for seed in range(4)]
    images = [cv2.imencode(".jpg", scene)[1].tobytes() for scene in scenes]
    stopped = threading.Event()

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            is_allowed = (
                self.headers["Authorization"] == "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
            )
            self.send_response(200 if is_allowed else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            if is_allowed:
                with suppress(ConnectionError):
                    self.send_frames()

        def send_frames(self):
            for number in range(count):
                image = images[number % len(images)]
                self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(image))
                self.wfile.write(image + b"\r\n")
                if stopped.wait(seconds_apart):
                    return
            if then_hang:
                stopped.wait()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://admin:{PASSWORD}@127.0.0.1:{server.server_port}/video?pwd={PASSWORD}"
        finally:
            stopped.set()
            server.shutdown()
            thread.join()
