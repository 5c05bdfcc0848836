# Serves an export, without PyTorch:
#   docker build -t bertlab .
#   docker run -p 8080:8080 -e BERTLAB_API_KEY -v "$PWD/served:/model:ro" bertlab
FROM python:3.11-slim

WORKDIR /source
COPY requirements-serve.lock ./
RUN pip install --no-cache-dir --no-deps --requirement requirements-serve.lock
COPY pyproject.toml setup.cfg README.md LICENSE ./
COPY bertlab bertlab
COPY conf conf
COPY data/samples data/samples
RUN pip install --no-cache-dir --no-deps .

USER 65534
WORKDIR /tmp
ENV BERTLAB_CACHE=/tmp/cache
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["bertlab"]
CMD ["serve", "checkpoint=/model", "host=0.0.0.0"]
