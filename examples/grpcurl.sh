#!/usr/bin/env bash
# Learns one image and classifies another. The daemon serves reflection, so grpcurl needs no protos.
#
#   examples/grpcurl.sh HOST:PORT TEACH.jpg CLASSIFY.jpg
set -euo pipefail
address=${1:?expected HOST:PORT}
sample_base64=$(base64 <"${2:?expected an image to learn}" | tr -d '\n')
query_base64=$(base64 <"${3:?expected an image to classify}" | tr -d '\n')

grpcurl -plaintext "$address" list plateful.v1.Kiosk

# An image exceeds the size limit of an argument, so `-d @` reads the request from stdin.
printf '{"label": "Example dish", "photo": {"encoded": "%s"}, "last": true}' "$sample_base64" |
  grpcurl -plaintext -d @ "$address" plateful.v1.Technician/Learn

printf '{"photo": {"encoded": "%s"}, "max_candidates": 3}' "$query_base64" |
  grpcurl -plaintext -d @ "$address" plateful.v1.Kiosk/Classify

# Reverts the Learn call.
grpcurl -plaintext "$address" plateful.v1.Technician/Undo
