"""The ClientApp, under the name that the app bundle gives it."""

from fedmeta.deployment import client_app

app = client_app.app
