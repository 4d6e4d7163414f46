"""The ServerApp, under the name that the app bundle gives it."""

from fedmeta.deployment import server_app

app = server_app.app
