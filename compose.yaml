# docker compose up              CPU
# docker compose up cuda         NVIDIA GPU
x-server: &server
  ports:
    - 127.0.0.1:8000:8000
  environment: # inherited from the shell, if set
    - CLEARHEAD_MODEL
    - CLEARHEAD_DTYPE
    - CLEARHEAD_MEMORY
    - CLEARHEAD_API_KEY
    - CLEARHEAD_ALLOWED_HOST
    - CLEARHEAD_CORS_ORIGIN
    - CLEARHEAD_SERVED_MODEL_NAME
    - HF_TOKEN
  volumes:
    - cache:/cache
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 35s # --grace is 30 s
  restart: on-failure:3

services:
  cpu:
    <<: *server
    image: clearhead:cpu
    build: { context: ., target: cpu }

  cuda:
    <<: *server
    profiles: [cuda]
    image: clearhead:cuda
    build: { context: ., target: cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  cache:
