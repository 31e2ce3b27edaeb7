apiVersion: v2
name: sandkeeper
description: Isolated Linux sandboxes for AI agents, over gRPC
type: application
version: 0.2.0
appVersion: 0.2.0
